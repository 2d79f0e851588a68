"""One module for each kind of receiver. `tests/alerts/test_receivers.py` is their contract."""

from flopledger.alerts.receivers.alertmanager import Alertmanager
from flopledger.alerts.receivers.base import Receiver
from flopledger.alerts.receivers.pagerduty import PagerDuty
from flopledger.alerts.receivers.slack import Slack
from flopledger.alerts.receivers.webhook import Webhook

RECEIVERS: dict[str, type[Receiver]] = {
    "webhook": Webhook,
    "slack": Slack,
    "pagerduty": PagerDuty,
    "alertmanager": Alertmanager,
}
