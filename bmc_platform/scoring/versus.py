"""`bmc versus`: two models on the user's prompts, judged in both orders."""

from dataclasses import replace

from bmc_platform.scoring import inputs
from bmc_platform.scoring.asking import (
    asker_for,
    model_for,
    platform_errors,
    require_template,
    store,
    template_of,
)
from bmc_platform.scoring.settings import VersusSettings
from bmc_platform.stage import StageContext, Summary
from evals import evaluation, pairwise
from evals.generating import generate


def run(settings: VersusSettings, context: StageContext) -> Summary:
    prompts, set_aside = inputs.load_prompts(settings)
    prompts = prompts.adjusted(settings.limit, settings.max_tokens)
    judging = pairwise.PairwiseJudging(pairwise.OWN_PROMPT, settings.judge_max_tokens, strong=1)
    asker = asker_for(context)
    sides = {
        "model": (settings.model, settings.endpoint, settings.api_key_env),
        "baseline": (settings.baseline, settings.baseline_endpoint, settings.baseline_api_key_env),
    }
    judge_at = (settings.judge, settings.judge_endpoint, settings.judge_api_key_env)
    for name, url, _ in sides.values():
        require_template(name, url, settings.template)
    require_template(settings.judge, settings.judge_endpoint)
    answers = {}
    # One model is served at a time, so a cluster that can hold the largest is enough.
    with platform_errors():
        with model_for(settings, context, *judge_at) as judge:
            judging.try_judge(asker, judge)
        for side, location in sides.items():
            with model_for(settings, context, *location, settings.template) as model:
                # The side is in the name because two endpoints may call their models the same.
                answers[side] = generate(asker, model, replace(prompts, name=side), settings.seed)
        with model_for(settings, context, *judge_at) as judge:
            result = evaluation.head_to_head(
                asker, judge, judging, prompts, answers["model"], answers["baseline"], settings.seed
            )
    result.summary["protocol"] |= {"template": template_of(settings), "baseline": settings.baseline}
    return {
        "model": settings.model,
        "baseline": settings.baseline,
        "unanswered": len(asker.unanswered),
        "results": {result.name: store(result, context) | set_aside},
    }
