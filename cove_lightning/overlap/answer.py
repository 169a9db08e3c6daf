"""`Overlap`: the answer to whether some identities trained an encoder."""

from dataclasses import dataclass

_NO_RECORD = "the encoder has no record of the identities that trained it"


@dataclass(frozen=True)
class Overlap:
    """Whether some identities trained an encoder: some did, none did, or it was not checked.

    It is true only if some did. As text, it gives the answer in plain words.

    Attributes:
        checked: The number of identities that were looked up, by their labels.
        trained: How many of them trained the encoder, or None if that could not be checked.
        validated: How many of them were validated on in training, or None if that could not be checked. Those
            identities only picked the checkpoint, and may calibrate.
        numbered: Whether all the labels that were looked up are numbers.
        reason: Why `trained` is None, if the encoder has a record of its training.
    """

    checked: int
    trained: int | None
    validated: int | None
    numbered: bool
    reason: str | None = None

    def __bool__(self) -> bool:
        return bool(self.trained)

    @property
    def picked_checkpoint(self) -> bool | None:
        """Whether any of the identities were validated on in training, or None if that is not known."""
        return None if self.validated is None else self.validated > 0

    def __str__(self) -> str:
        if self.trained:
            other = "numbers" if self.numbered else "names"
            return (
                f"Of these {self.checked:,} identities, {self.trained:,} trained the encoder, so the guarantee does "
                f"not hold for them. Use other identities. If they only share their {other} with the training "
                "identities, set `check_overlap=False`."
            )
        if self.trained is None:
            answer = f"Not checked for overlap with training: {self.reason or _NO_RECORD}."
        else:
            answer = (
                f"By their labels, none of these {self.checked:,} identities trained the encoder in a recorded run."
            )
        if self.validated:
            return f"{answer} Of these identities, {self.validated:,} picked its checkpoint in validation."
        return answer
