"""Links that wrap a whole model."""

from collections.abc import Callable
from typing import Any

from minigrad._errors import bad_type, bad_value
from minigrad.functions.loss import accuracy, softmax_cross_entropy
from minigrad.links.link import Chain
from minigrad.links.reporter import report


class Classifier(Chain):
    """Takes a predictor's arguments and the labels, and returns `lossfun(predictor(...), labels)`.

    `label_key` is the position or the keyword of the labels. A call leaves `y`, `loss` and `accuracy` as
    attributes, and reports the last two. Set `compute_accuracy` to False to skip `accfun`.
    """

    compute_accuracy = True

    def __init__(
        self,
        predictor: Callable[..., Any],
        lossfun: Callable[..., Any] = softmax_cross_entropy,
        accfun: Callable[..., Any] = accuracy,
        label_key: int | str = -1,
    ) -> None:
        if not isinstance(label_key, int | str):
            raise bad_type("Classifier", "label_key", "be an integer or a string", repr(label_key))
        super().__init__()
        self.lossfun, self.accfun, self.label_key = lossfun, accfun, label_key
        self.y: Any = None
        self.loss: Any = None
        self.accuracy: Any = None
        with self.init_scope():
            self.predictor = predictor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs, key = list(args), self.label_key
        try:
            labels = kwargs.pop(key) if isinstance(key, str) else inputs.pop(key)
        except LookupError:
            got = f"{len(args)} by position and {list(kwargs)} by keyword"
            raise bad_value("Classifier", "the arguments", f"hold the labels at {key!r}", got) from None
        self.y = self.loss = self.accuracy = None  # Frees the last graph before the next is built.
        self.y = self.predictor(*inputs, **kwargs)
        self.loss = self.lossfun(self.y, labels)
        report({"loss": self.loss}, self)
        if self.compute_accuracy:
            self.accuracy = self.accfun(self.y, labels)
            report({"accuracy": self.accuracy}, self)
        return self.loss
