"""What the workflows tell the command."""

from cove_lightning.core import feedback
from cove_lightning.core.launch import is_first_rank as is_first_rank


class Feedback(feedback.Feedback):
    def in_callers_terms(self, message: str) -> str:
        """A message that will be stored, with its options spelled as the caller spells them."""
        return message


SILENT = Feedback()
