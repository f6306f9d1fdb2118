"""What the serving tests share."""

import time

import openai
import torch

QUESTION = [{"role": "user", "content": "What is 3 plus 4?"}]


def client_of(url, api_key):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=240, http_client=direct)


def own_answer(model, tokenizer, ids, max_tokens):
    """transformers' own greedy `generate`."""
    output = model.generate(torch.tensor([ids]), max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)


def chat_ids(tokenizer, messages, **options):
    options = options or {"add_generation_prompt": True}
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
