"""Transformers with the static cache that makes it compile its step, and peft's LoRA."""

import itertools

import torch
import transformers

from benchmarks.tasks import LEARNING_RATE, LORA, NEW_TOKENS, PROMPT, SAMPLING, Contender


def _loaded(task):
    model = transformers.AutoModelForCausalLM.from_pretrained(task.pretrained, dtype=torch.bfloat16)
    return model.to("cuda" if task.on_gpu else "cpu")


def generate(task):
    model, options = _loaded(task), SAMPLING.get(task.row, {})
    model.generation_config.eos_token_id = None
    prompts = torch.tensor(task.prompts(), device=model.device)
    options = options | {"do_sample": bool(options), "cache_implementation": "static"}

    def run(count):
        for _ in range(count // NEW_TOKENS):
            tokens = model.generate(prompts, max_new_tokens=NEW_TOKENS, **options)
            assert len(tokens[0].tolist()) == len(PROMPT) + NEW_TOKENS

    @torch.no_grad()
    def probe():
        run(NEW_TOKENS)
        return model(prompts[:1]).logits.float().abs().mean().item()

    return Contender(sum(p.numel() for p in model.parameters()), probe, run, granule=NEW_TOKENS)


def lora(task):
    """As on our side, the base is in bfloat16, and the adapters are float32 but compute in that."""
    import peft

    config = peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules="all-linear")
    model = peft.get_peft_model(_loaded(task), config).train()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, LEARNING_RATE, fused=True)
    batches = [torch.tensor(tokens, device=model.device).long() for tokens in task.texts()]

    @torch.compile
    def loss(tokens):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def step(tokens):
        optimizer.zero_grad()
        (value := loss(tokens)).backward()
        optimizer.step()
        return value.detach()

    def run(steps):
        for tokens in itertools.islice(itertools.cycle(batches), steps):
            value = step(tokens)
        value.item()

    peak = torch.cuda.max_memory_allocated if task.on_gpu else lambda: 0
    count = sum(p.numel() for p in trained)
    return Contender(count, lambda: step(batches[0]).item(), run, fewest=8, peak_bytes=peak)
