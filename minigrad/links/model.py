"""Links that wrap a whole model."""

from collections.abc import Callable
from typing import Any

from minigrad._errors import bad_type, bad_value
from minigrad.backends.devices import is_array
from minigrad.backends.placement import device_scope
from minigrad.engine import Variable, as_array
from minigrad.functions.loss import accuracy, softmax_cross_entropy
from minigrad.links.link import Chain
from minigrad.links.reporter import label_count, report


class Classifier(Chain):
    """Takes a predictor's arguments and the labels, and returns `lossfun(predictor(...), labels)`.

    `label_key` is the position or the keyword of the labels. A call leaves `y`, `loss` and `accuracy` as
    attributes, and reports the last two. Set `compute_accuracy` to False to skip `accfun`. The
    default one leaves out the labels that the loss ignores, and any other that is not a class.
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
        is_default = self.compute_accuracy and self.accfun is accuracy
        t, is_valid = self._valid_labels(as_array(labels), are_scores=is_default)
        if is_default and is_valid is not None:
            with device_scope(t):
                self.accuracy = accuracy(self.y, (t + 1) * is_valid - 1, ignore_label=-1)
        elif self.compute_accuracy:
            self.accuracy = self.accfun(self.y, labels)
        for mean in (self.accuracy, self.loss):  # An Evaluator weighs the batch by their counts.
            if is_valid is not None and isinstance(mean, Variable) and label_count(mean) is None:
                with device_scope(t):
                    count = label_count(self.accuracy)
                    vars(mean)["_count"] = is_valid.sum() if count is None else count
        report({"loss": self.loss} | ({"accuracy": self.accuracy} if self.compute_accuracy else {}), self)
        return self.loss

    def _valid_labels(self, t: Any, are_scores: bool) -> tuple[Any, Any]:
        """The labels as int64, and a mask of those that count. It is None if they are not class numbers.

        With `are_scores`, `y` has one score for each class, so a label must be less than its width.
        """
        y = as_array(self.y)
        are_integers = is_array(t) and t.dtype.kind in "iu"
        if not (are_integers and is_array(y) and y.ndim > t.ndim > 0 and y.shape[1] > 1):
            return t, None
        with device_scope(t):
            t = t.astype("int64", copy=False)
            is_valid = t >= 0
            if are_scores:
                is_valid &= t < y.shape[1]
            if (ignored := getattr(self.loss, "_ignore_label", None)) is not None:
                is_valid &= t != ignored
        return t, is_valid
