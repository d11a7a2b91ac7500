"""`--traffic`: telling which kind of file it is."""

import csv
import logging
from pathlib import Path

from toolkit.deployment.cells import FORMS
from toolkit.deployment.traffic import Traffic, describe_mix
from toolkit.deployment.traffic_log import read_json, read_log
from toolkit.deployment.traffic_table import read_table
from toolkit.errors import BadInput
from toolkit.system.files import read_text

log = logging.getLogger(__name__)

MAX_MEGABYTES = 128


def read_traffic(path: Path, named_by: str = "--traffic") -> Traffic:
    text = read_text(path, named_by, MAX_MEGABYTES)
    try:
        traffic = read_json(path, text) or read_table(path, text) or read_log(path, text)
    except csv.Error as error:
        raise BadInput(f"{path} cannot be read as a table ({error}). {FORMS}") from error
    if not traffic.counts:
        raise BadInput(f"{path} holds no batch sizes. {FORMS}")
    form = "a log" if traffic.order else "a table"
    log.info("Read %s as %s of %s calls: %s.", path, form, f"{traffic.calls:,}", describe_mix(traffic.counts))
    return traffic
