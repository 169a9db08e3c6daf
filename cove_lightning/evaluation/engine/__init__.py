"""The engine: `measuring.measure` turns a protocol into measurements. Nothing else in `evaluation` scores pairs."""
