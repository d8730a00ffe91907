"""`seqloom data`."""

import json

from seqloom.launch.cli.options import AsJson, Config, Overrides
from seqloom.utils.errors import SeqloomError


def data(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Prepare the corpora, and report what is in them."""
    from seqloom.config import load_config

    settings = load_config(config, overrides or ())
    if settings.data.stream:
        raise SeqloomError("data.stream has no store to prepare: set data.stream=false to make one and see its report")

    from seqloom.data.report import as_text, report
    from seqloom.trainer.plan.experiment import prepare_experiment

    experiment, survey = prepare_experiment(settings)
    facts = report(experiment.config, survey, experiment.prepared)
    print(json.dumps(facts) if as_json else as_text(facts))
