"""Generation in Transformers, with the static cache that makes it compile its step."""

import torch
import transformers

from benchmarks.tasks import NEW_TOKENS, PROMPT, Contender


def generate(task):
    model = transformers.AutoModelForCausalLM.from_pretrained(task.folder / task.row)
    model = model.to("cuda" if task.on_gpu else "cpu")
    model.generation_config.eos_token_id = None
    prompt = torch.tensor([PROMPT], device=model.device)

    def run(count):
        for _ in range(count // NEW_TOKENS):
            tokens = model.generate(
                prompt, max_new_tokens=NEW_TOKENS, do_sample=False, cache_implementation="static"
            )
            assert len(tokens[0].tolist()) == len(PROMPT) + NEW_TOKENS

    @torch.no_grad()
    def probe():
        run(NEW_TOKENS)
        return model(prompt).logits.float().abs().mean().item()

    return Contender(sum(p.numel() for p in model.parameters()), probe, run, granule=NEW_TOKENS)
