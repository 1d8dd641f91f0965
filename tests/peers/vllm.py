"""A server that keeps to vLLM's contract, over a stock transformers model with peft adapters.

Like vLLM, it takes sampling defaults from its own settings, and reports log-probabilities from before the temperature
unless told otherwise. `fault` makes it misbehave.
"""

import threading

import peft
import torch
import transformers


class Vllm:
    def __init__(self, model, fault=None):
        self.model, self.fault = model, fault
        self.base = transformers.AutoModelForCausalLM.from_pretrained(model)
        self.adapters, self.events, self._lock = {}, [], threading.Lock()

    def __call__(self, request):
        with self._lock:
            return getattr(self, request["path"].removeprefix("/v1/"))(request)

    def load_lora_adapter(self, request):
        name = request["lora_name"]
        if self.fault == "no runtime updates":
            return 404, {"detail": "Not Found"}
        if name in self.adapters:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        base = transformers.AutoModelForCausalLM.from_pretrained(self.model)
        self.adapters[name] = peft.PeftModel.from_pretrained(base, request["lora_path"])
        self.events.append(("load", name))
        return 200, f"Success: LoRA adapter '{name}' added successfully.".encode()

    def unload_lora_adapter(self, request):
        if not self.adapters.pop(name := request["lora_name"], None):
            return error(404, f"The lora adapter '{name}' cannot be found.")
        self.events.append(("unload", name))
        return 200, f"Success: LoRA adapter '{name}' removed successfully.".encode()

    @torch.no_grad()
    def completions(self, request):
        if self.fault == "restarts" and len(self.events) == 3:
            self.adapters.clear()
        if (name := request["model"]) not in self.adapters:
            return error(404, f"The model `{name}` does not exist.")
        model = self.base if self.fault in ("base", "says base") else self.adapters[name]
        generator, tokens, logprobs = torch.Generator().manual_seed(request["seed"]), [], []
        while len(tokens) < request.get("max_tokens", 16) and not {*tokens[-1:]} & {*request["stop_token_ids"]}:
            raw = model(input_ids=torch.tensor([request["prompt"] + tokens])).logits[0, -1]
            logits = raw / request["temperature"]
            if top_k := request.get("top_k", 2):
                logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
            tokens.append(int(torch.multinomial(logits.softmax(-1), 1, generator=generator)))
            logprobs.append(float((raw if self.fault == "raw" else logits).log_softmax(-1)[tokens[-1]]))
        choice = {
            "index": 0,
            "text": "",
            "finish_reason": "stop" if tokens[-1] in request["stop_token_ids"] else "length",
        }
        gives_logprobs = request.get("logprobs") is not None and self.fault != "no logprobs"
        choice["logprobs"] = {"token_logprobs": logprobs} if gives_logprobs else None
        if request.get("return_token_ids"):
            choice |= {"token_ids": tokens, "prompt_token_ids": request["prompt"]}
        return 200, {
            "object": "text_completion",
            "model": "base" if self.fault == "says base" else name,
            "choices": [choice],
        }


def error(status, message):
    return status, {"error": {"message": message, "code": status}}
