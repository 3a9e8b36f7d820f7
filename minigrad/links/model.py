"""Links that wrap a whole model."""

from collections.abc import Callable
from typing import Any

from minigrad._errors import bad_type, bad_value
from minigrad.backends.devices import is_array
from minigrad.backends.placement import device_scope
from minigrad.engine import Variable, as_array
from minigrad.functions.loss import accuracy, softmax_cross_entropy
from minigrad.links.link import Chain
from minigrad.links.reporter import count_of, report


class Classifier(Chain):
    """Takes a predictor's arguments and the labels, and returns `lossfun(predictor(...), labels)`.

    `label_key` is the position or the keyword of the labels. A call leaves `y`, `loss` and `accuracy` as
    attributes, and reports the last two. Set `compute_accuracy` to False to skip `accfun`. The
    default one leaves out the labels that the loss ignores, and any other that is no class.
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
        if self.compute_accuracy:
            self.accuracy = self._accuracy(labels)
        report({"loss": self.loss} | ({"accuracy": self.accuracy} if self.compute_accuracy else {}), self)
        return self.loss

    def _accuracy(self, labels: Any) -> Any:
        """Also tells it, and the loss, how many labels count. An Evaluator weighs the batch by that."""
        y, t = as_array(self.y), as_array(labels)
        if not (
            is_array(y) and is_array(t) and t.dtype.kind in "iu" and y.ndim > t.ndim > 0 and y.shape[1] > 1
        ):
            return self.accfun(self.y, labels)
        with device_scope(t):
            t = t.astype("int64", copy=False)
            counted = (t >= 0) & (t < y.shape[1])
            if (ignored := getattr(self.loss, "_ignore_label", None)) is not None:
                counted &= t != ignored
            if self.accfun is accuracy:
                score = accuracy(self.y, (t + 1) * counted - 1, ignore_label=-1)
            else:
                score = self.accfun(self.y, labels)
            for mean in (self.loss, score):
                if isinstance(mean, Variable) and count_of(mean) is None:
                    vars(mean)["_count"] = counted.sum()
        return score
