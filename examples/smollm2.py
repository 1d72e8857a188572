"""Take SmolLM2 from the Hugging Face hub to an integer prefill and decode pair, and let both models write.

    pip install 'jaxrt[torch]' transformers
    python examples/smollm2.py TEXT_FILE

TEXT_FILE is any prose to calibrate on, of which the first 8,192 tokens are used. The models are kept in
--folder, and a step whose file is there already is skipped.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor

import jaxrt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 128  # tokens: the prompt and the answer together
RECORDS = 64
HIDDEN = -1e4  # what a mask adds to the score of a token that may not be seen


class Cache:
    """Hands each layer its past keys and values, and collects the new ones."""

    def __init__(self, past: Sequence[Tensor]) -> None:
        self.past, self.new = past, []

    def update(
        self, key: Tensor, value: Tensor, layer: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        self.new += key, value
        if not self.past:
            return key, value
        return torch.cat([self.past[2 * layer], key], 2), torch.cat([self.past[2 * layer + 1], value], 2)


class Network(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net
        cos, sin = net.model.rotary_emb(torch.zeros(1), torch.arange(LENGTH)[None])
        self.register_buffer("cos", cos)
        self.register_buffer("sin", sin)
        self.register_buffer("causal", torch.full((1, 1, LENGTH, LENGTH), HIDDEN).triu(1))

    def run(
        self, tokens: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor, past: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        body, cache = self.net.model, Cache(past)
        x = body.embed_tokens(tokens)
        for layer in body.layers:
            x = layer(x, attention_mask=mask, position_embeddings=rotation, past_key_values=cache)
        return self.net.lm_head(body.norm(x)), *cache.new


class Prefill(Network):
    """All tokens at once. Returns their logits, and each layer's keys and values."""

    def forward(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return self.run(tokens, (self.cos, self.sin), self.causal, ())


class Decode(Network):
    """One token. As in TICO's own wrappers, it comes last in the mask, and only its entries are returned."""

    def forward(self, token: Tensor, position: Tensor, mask: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        return self.run(token, (self.cos[:, position], self.sin[:, position]), mask, past)


def export(prefill: Path, decode: Path) -> None:
    import tico

    net = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, attn_implementation="eager", dtype=torch.float32
    )
    shape = 1, net.config.num_key_value_heads, LENGTH - 1, net.config.head_dim
    past = [torch.zeros(shape) for _ in range(2 * len(net.model.layers))]
    step = torch.tensor([[1]]), torch.tensor([1]), torch.zeros(1, 1, 1, LENGTH), *past
    config = tico.CompileConfigV1(circle_optimize=False)  # it is slow, and `quantize` optimizes anyway
    for path, module, example in (
        (prefill, Prefill(net), (torch.ones(1, LENGTH, dtype=torch.int64),)),
        (decode, Decode(net), step),
    ):
        tico.convert(module.eval(), example, strict=False, config=config).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--folder", type=Path, default=Path("smollm2"))
    parser.add_argument("--scheme", default="w4a16")
    parser.add_argument("--prompt", default="What is gravity?")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer.encode(arguments.text_file.read_text(encoding="utf-8"), verbose=False)[: RECORDS * LENGTH]
    if len(ids) < LENGTH:
        parser.error(f"the text has {len(ids)} tokens, and one record takes {LENGTH}")
    records = np.reshape(ids[: len(ids) // LENGTH * LENGTH], (-1, LENGTH))

    arguments.folder.mkdir(parents=True, exist_ok=True)
    pair = [arguments.folder / "prefill.circle", arguments.folder / "decode.circle"]
    if not all(path.exists() for path in pair):
        export(*pair)
    integer = arguments.folder / f"{arguments.scheme}.circle"
    if not integer.exists():
        jaxrt.quantize(pair, records, scheme=arguments.scheme, progress=True).save(integer)

    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
    for name, model in (("float32", pair), (arguments.scheme, integer)):
        tokens = jaxrt.generate(model, prompt, arguments.tokens, stop=tokenizer.eos_token_id)
        print(f"{name}: {tokenizer.decode(tokens, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
