"""The README's way from a timm name and class folders to a scored 8-bit file. It downloads the network."""

import re
from pathlib import Path

import numpy as np
import pytest

README = Path(__file__).parents[1] / "README.md"


def crops(count):
    """Of a portrait in the public domain, in many sizes and proportions."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    photo, random = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)), np.random.default_rng(0)
    for size in random.integers(200, 400, (count, 2)):
        corner = random.integers(photo.size - size)
        yield photo.crop((*corner, *(corner + size)))


@pytest.mark.slow
def test_both_models_find_the_classes_that_pytorch_does(tmp_path, monkeypatch):
    torch, _, timm = map(pytest.importorskip, ("torch", "tico", "timm"))
    (code,) = re.findall(r"<!-- from-timm -->\n```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)
    assert len(code.splitlines()) <= 10

    # The 30 crops that PyTorch is surest of, each in the folder of its answer.
    net = timm.create_model(re.search(r'create_model\("(.*?)"', code)[1], pretrained=True).eval()
    transform, pictures = timm.data.create_transform(**timm.data.resolve_data_config(model=net)), [*crops(45)]
    with torch.no_grad():
        best, classes = net(torch.stack([*map(transform, pictures)])).topk(2)
    for number in (best[:, 1] - best[:, 0]).argsort()[:30]:
        folder = tmp_path / "val" / str(classes[number, 0].item())
        folder.mkdir(parents=True, exist_ok=True)
        pictures[number].save(folder / f"{number}.bmp")
    assert max(len([*folder.iterdir()]) for folder in (tmp_path / "val").iterdir()) < 20  # guessing fails

    monkeypatch.chdir(tmp_path)
    exec(code, names := {})

    scores = names["scores"]
    assert scores.records == 27
    assert scores["float"].value == 1
    assert scores["w8a8"].value > 0.9
    assert scores["w8a8"].work["w8a8"] >= 0.9
    assert Path("w8a8.circle").stat().st_size < 0.3 * scores["float"].bytes
