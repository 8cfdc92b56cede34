"""`handhold serve`"""

from contextlib import closing

from handhold_app.cli.flags import setting_flag, with_flags
from handhold_app.engine.logs import configure_logging
from handhold_app.engine.settings import Settings, read_settings


@with_flags(*map(setting_flag, Settings.model_fields))
def serve(**flags: object) -> None:
    """Answer POST /predict over HTTP.

    Each option is also a variable: --max-queue is HANDHOLD_MAX_QUEUE.
    """
    settings = read_settings(**{name: value for name, value in flags.items() if value is not None})
    configure_logging(settings.log_level)

    from handhold_app.engine.service import Service
    from handhold_app.engine.workers import start_workers
    from handhold_app.http.server import run

    if workers := start_workers(settings):
        with closing(workers):
            run(Service(workers.model, settings, workers))
    else:
        run(Service(settings.load_predictor(), settings))
