"""The engine: what each rule accepts in each draw, found from the highest scores alone."""
