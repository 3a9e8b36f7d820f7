"""torchvision's own Mask R-CNN with our `roi_align`, its benchmark, and the code in the docs."""

import pytest

from benchmarks.steps import difference, on_host

from ..pages import run_page

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
bridge = pytest.importorskip("benchmarks.bridge")


def test_mask_rcnn_gives_the_same_losses_and_gradients(monkeypatch):
    sizes, (ours, theirs) = set(), bridge.SIDES

    def watched(*arguments, **options):
        y = ours(*arguments, **options)
        sizes.add(y.shape[-1])
        return y

    monkeypatch.setattr(bridge, "SIDES", (watched, theirs))
    got, expected = (on_host(step()) for step in bridge.model_steps(small=True, dtype=torch.float64))
    assert sizes == {7, 14, 28}
    assert difference(got, expected) < 1e-9


def test_the_benchmark_prints_its_rows(capsys):
    bridge.main(["--small", "--rounds", "1"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 5 and all(float(cells[4]) < 1e-2 for cells in rows)


def test_the_code_in_the_docs_runs(monkeypatch):
    monkeypatch.setattr(torchvision.ops.poolers, "roi_align", torchvision.ops.roi_align)  # The page swaps it.
    run_page("docs/pytorch.md")
