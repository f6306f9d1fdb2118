"""`bmc serve`."""

import threading
from contextlib import suppress
from dataclasses import replace

from bmc_platform import models
from bmc_platform.data.templates import template_source
from bmc_platform.errors import UserError
from bmc_platform.progress import say
from bmc_platform.serving.listener import is_loopback, listen, read_key
from bmc_platform.serving.settings import ServeSettings
from bmc_platform.stage import Place, Placement


def run(settings: ServeSettings, place: Place) -> None:
    """Serve until interrupted. The URL goes to standard output once the models answer."""
    api_key = read_key(settings.api_key_env)
    if not api_key and not is_loopback(settings.host):
        raise UserError(
            f"Other machines can reach {settings.host}, so the server needs an API key. "
            f"Set {settings.api_key_env} to one, or leave out --host."
        )
    if not api_key and settings.api_key_env != ServeSettings.model_fields["api_key_env"].default:
        raise UserError(f"{settings.api_key_env} is not set. Set it to the API key that clients must send.")
    pinned = {name: models.pin(reference) for name, reference in settings.named_models().items()}
    if settings.template:
        template_source(settings.template)
    with suppress(KeyboardInterrupt), listen(settings.host, settings.port) as listener:
        placement = _share(settings, place)

        from bmc_platform.serving.app import serving

        say(f"Loading {', '.join(pinned)}.")
        with serving(pinned, settings, placement, listener, api_key) as endpoint:
            for name, length in endpoint.max_lengths.items():
                say(f"Serving {name} on {endpoint.engine}, with a context of {length:,} tokens.")
            say(f"Clients must send the key in {settings.api_key_env}." if api_key else "No key is needed.")
            say("Press Ctrl-C to stop.")
            print(endpoint.url, flush=True)
            threading.Event().wait()


def _share(settings: ServeSettings, place: Place) -> Placement:
    """What each model may take, so that all of them fit side by side."""
    count, least = len(settings.model), max(1, settings.min_workers or 0)
    alone = place(settings.model_copy(update={"min_workers": least}))
    if count > 1:
        together = {"workers": count * (settings.workers or least), "min_workers": count * least}
        alone = replace(place(settings.model_copy(update=together)), workers=alone.workers)
    return replace(alone, min_workers=settings.min_workers)
