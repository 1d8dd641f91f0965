"""A client of Tinker's SDK that samples, trains and saves at each step, and goes on from the last state that it saved.

Its arguments are the server's URL, the model, and a file to which it adds a line for each step that has been saved.
"""

import json
import sys
from itertools import count
from pathlib import Path

import tinker
from tinker import types

PROMPT = list(range(20, 32))


def datum(sample, advantage):
    tokens = PROMPT + sample.tokens
    zeros = [0.0] * (len(PROMPT) - 1)
    advantages = zeros + [advantage] * len(sample.tokens)
    inputs = {"target_tokens": tokens[1:], "logprobs": zeros + sample.logprobs, "advantages": advantages}
    return types.Datum(types.ModelInput.from_ints(tokens[:-1]), inputs)


def main(url, model, log):
    saved = [json.loads(line) for line in log.read_text().splitlines()]
    with tinker.ServiceClient(base_url=url, api_key="tml-local") as client:
        if saved:
            trainer = client.create_training_client_from_state_with_optimizer(saved[-1]["path"]).result()
        else:
            trainer = client.create_lora_training_client(model, rank=4, seed=1).result()
        for step in count(len(saved)):
            sampler = trainer.save_weights_and_get_sampling_client().result()
            params = types.SamplingParams(max_tokens=4, seed=step, stop=[])
            samples = sampler.sample(types.ModelInput.from_ints(PROMPT), 4, params).result().sequences
            data = [datum(sample, sample.tokens[0] % 2 - 0.5) for sample in samples]
            loss = trainer.forward_backward(data, "importance_sampling")
            trainer.optim_step(types.AdamParams(learning_rate=1e-3)).result()
            record = {
                "tokens": [sample.tokens for sample in samples],
                "logprobs": [output["logprobs"].tolist()[-1] for output in loss.result().loss_fn_outputs],
                "path": trainer.save_state(f"step-{step}").result().path,
            }
            with log.open("a") as file:
                print(json.dumps(record), file=file)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
