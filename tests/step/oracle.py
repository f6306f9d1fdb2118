"""The printed formulas, on padded rows, full logits and the model's own eager attention.

It shares no code with the fast step.
"""

import copy

import torch
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence


def plain_copy(model):
    model = copy.deepcopy(model).eval()
    model.config._attn_implementation = "eager"
    return model


def response_log_probs(model, prompts, responses):
    """For each response, its tokens' log-probabilities."""
    rows = [torch.tensor([*prompt, *response]) for prompt, response in zip(prompts, responses, strict=True)]
    ids = pad_sequence(rows, batch_first=True).to(model.device)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(model.device)
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
    taken = logits.double().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    return [taken[i, len(prompts[i]) - 1 : len(row) - 1] for i, row in enumerate(rows)]


def pair_log_probs(model, rows):
    """For each pair, the winner's and the loser's."""
    prompts = [row["prompt_ids"] for row in rows]
    responses = [row[f"{side}_ids"] for side in ("chosen", "rejected") for row in rows]
    values = response_log_probs(model, prompts * 2, responses)
    return list(zip(values[: len(rows)], values[len(rows) :], strict=True))


def lambdas(name, row, side, log_probs, delta):
    if name.endswith(("-mc", "-bmc")):
        raised = 1 + torch.minimum(1 / log_probs.detach().exp(), log_probs.new_tensor(delta))
        return torch.where(log_probs.new_tensor(row[f"{side}_diff"]) == 1, raised, 1.0)
    if name.endswith("-ew"):
        return 1 + delta * log_probs.new_tensor(row[f"{side}_weights"])
    return torch.ones_like(log_probs)


def pair_loss(name, c, row, policy, reference):
    score, reward, diff, length = [], [], [], []
    for side, log_pi, log_ref in zip(("chosen", "rejected"), policy, reference, strict=True):
        weight = lambdas(name, row, side, log_pi, c.delta)
        on_reference = (
            lambdas(name, row, side, log_ref, c.delta) if c.reference_weighting != "policy" else weight
        )
        score.append((weight * log_pi).sum())
        reward.append((weight * log_pi - on_reference * log_ref).sum())
        diff.append(log_pi[log_pi.new_tensor(row[f"{side}_diff"]) == 1].sum())
        length.append(len(log_pi))
    h, nll = reward[0] - reward[1], -policy[0].mean()
    match name.partition("-")[0]:
        case "dpo":
            loss = -logsigmoid(c.beta * h)
        case "ipo":
            loss = (reward[0] / length[0] - reward[1] / length[1] - 1 / (2 * c.tau)) ** 2
        case "rdpo":
            loss = -logsigmoid(c.beta * h + c.alpha * (length[0] - length[1]))
        case "simpo":
            loss = -logsigmoid(c.beta * score[0] / length[0] - c.beta * score[1] / length[1] - c.gamma)
        case "orpo":
            p_w, p_l = (score[0] / length[0]).exp(), (score[1] / length[1]).exp()
            loss = nll - c.kappa * logsigmoid(p_w.logit() - p_l.logit())
        case "figa":
            loss = -c.figa_a * diff[0] + c.figa_b * diff[1]
    return loss + c.nll_weight * nll


def preference_loss(name, config, policy, reference, rows):
    with torch.no_grad():
        reference_values = pair_log_probs(reference, rows)
    triples = zip(rows, pair_log_probs(policy, rows), reference_values, strict=True)
    return torch.stack([pair_loss(name, config, *triple) for triple in triples]).mean()


def sft_loss(model, rows):
    ids = [row["input_ids"] for row in rows]
    values = response_log_probs(model, [one[:1] for one in ids], [one[1:] for one in ids])
    trained = torch.tensor([flag == 1 for row in rows for flag in row["trained"][1:]])
    return -torch.cat(values)[trained].mean()
