"""Make the example: a small convolutional network for handwritten digits, and records to calibrate it.

    pip install ".[example]" && python examples/train_digits.py

The images and labels are the test set of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository, CC BY 4.0), as scikit-learn ships it.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxrt
from jaxrt.graph import Graph, Operator, Subgraph, Tensor, TensorType

FOLDER = Path(__file__).parent / "digits"
HELD_OUT, STEPS, BATCH = 400, 1500, 64


def untrained(random: np.random.Generator) -> jaxrt.Model:
    tensors = [Tensor("image", (1, 8, 8, 1))]
    operators = []

    def layer(
        name: str, kind: str, table: str, shape: tuple[int, ...], *constants: Any, **options: Any
    ) -> None:
        first = len(tensors) - 1
        for role, values in constants:
            tensors.append(Tensor(f"{name}/{role}", ()).with_data(values, TensorType.of(values.dtype)))
        tensors.append(Tensor(name, shape))
        last = len(tensors) - 1
        operators.append(Operator(kind, tuple(range(first, last)), (last,), table, options))

    def weights(*shape: int) -> list[tuple[str, np.ndarray]]:
        values = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32)
        return [("weights", values), ("bias", np.zeros(shape[0], np.float32))]

    convolve = {"padding": "SAME", "stride_h": 1, "stride_w": 1, "fused_activation_function": "RELU"}
    pool = {"padding": "VALID", "stride_h": 2, "stride_w": 2, "filter_height": 2, "filter_width": 2}
    layer("conv1", "CONV_2D", "Conv2DOptions", (1, 8, 8, 16), *weights(16, 3, 3, 1), **convolve)
    layer("conv2", "CONV_2D", "Conv2DOptions", (1, 8, 8, 32), *weights(32, 3, 3, 16), **convolve)
    layer("pool", "MAX_POOL_2D", "Pool2DOptions", (1, 4, 4, 32), **pool)
    layer("flat", "RESHAPE", "ReshapeOptions", (1, 512), ("shape", np.array([1, 512], np.int32)))
    layer("logits", "FULLY_CONNECTED", "FullyConnectedOptions", (1, 10), *weights(10, 512))
    subgraph = Subgraph(tuple(tensors), tuple(operators), (0,), (len(tensors) - 1,), "main")
    return jaxrt.Model(Graph((subgraph,), description="digits"))


def logits(model: jaxrt.Model, images: Any) -> jax.Array:
    return jax.vmap(lambda image: model(image[None])[0][0])(images)


def main() -> None:
    random, digits = np.random.default_rng(0), load_digits()
    order = random.permutation(len(digits.target))
    images, labels = (digits.images[order, :, :, None] / 16).astype(np.float32), digits.target[order]
    model, optimizer = untrained(random), optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))

    @jax.jit
    def step(model: jaxrt.Model, state: Any, images: Any, labels: Any) -> tuple[Any, Any]:
        def loss(model: jaxrt.Model) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(logits(model, images), labels).mean()

        updates, state = optimizer.update(jax.grad(loss)(model), state)
        return optax.apply_updates(model, updates), state

    state = optimizer.init(model)
    for _ in range(STEPS):
        chosen = random.integers(HELD_OUT, len(images), BATCH)
        model, state = step(model, state, images[chosen], labels[chosen])

    images, labels = images[:HELD_OUT], labels[:HELD_OUT]
    print(f"accuracy on the held-out records: {np.mean(logits(model, images).argmax(-1) == labels):.1%}")
    FOLDER.mkdir(exist_ok=True)
    model.save(FOLDER / "model.circle")
    np.save(FOLDER / "images.npy", images)
    np.save(FOLDER / "labels.npy", labels.astype(np.uint8))


if __name__ == "__main__":
    main()
