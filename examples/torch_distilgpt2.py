"""Fine-tune distilgpt2 for 20 AdamW steps twice: with torch's own optimizer, and with RemoteOptimizer.

It needs `pip install transformers`, and downloads the model from Hugging Face.
"""

import inspect
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import optstep
from optstep.torch import RemoteOptimizer

MODEL, STEPS, TOKENS = "distilbert/distilgpt2", 20, 32


def train(client: optstep.Client | None) -> list[float]:
    text = inspect.getdoc(torch.optim.AdamW)
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, max_length=STEPS * TOKENS, truncation=True).input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    if client:
        optimizer = RemoteOptimizer(model, optimizer, client, "distilgpt2")  # The one line that differs.
    scheduler = get_linear_schedule_with_warmup(optimizer, 4, STEPS)
    torch.manual_seed(0)
    losses = []
    for batch in torch.tensor(tokens).view(STEPS, 1, TOKENS):
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    with optstep.local() as client:
        remote_losses = train(client)
    local_losses = train(None)
    for step, (remote, local) in enumerate(zip(remote_losses, local_losses, strict=True), 1):
        print(f"step {step:2}: loss {remote:.6f} remote, {local:.6f} local")
    difference = max(abs(remote - local) for remote, local in zip(remote_losses, local_losses, strict=True))
    print(f"Largest difference from the local loss curve: {difference:.1e}")
    if not difference < 1e-4:
        sys.exit("The two curves differ by more than the float32 rounding tolerance.")


if __name__ == "__main__":
    main()
