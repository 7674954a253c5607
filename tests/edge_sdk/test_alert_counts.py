"""Hourly counts of alerts, which a device shares only if it has opted in."""

from collections import Counter

from edge_sdk.store import alert_counts
from tests.support import SPLIT

FLOWS = SPLIT.test[:200]


def detect(device, file, **options):
    return Counter(each.label for each in device.detect(file, **options) if each.alert)


def test_nothing_is_counted_until_the_device_opts_in_nor_kept_after(edge, folder, device, csv):
    detect(device, csv(FLOWS))
    assert "alerts: shared" in edge("limits", "--share-alerts", "--dir", folder).out
    assert alert_counts.recent(device._store) == []
    assert detect(device, csv(FLOWS))
    assert alert_counts.recent(device._store)
    device.limit(share_alerts=False)
    device.limit(share_alerts=True)
    assert alert_counts.recent(device._store) == []


def test_every_alert_counts_for_its_hour_and_class_for_two_days(device, csv, monkeypatch):
    device.limit(share_alerts=True)
    monkeypatch.setattr(alert_counts, "_hour", lambda: 1000)
    once = sorted(detect(device, csv(FLOWS)).items())
    monkeypatch.setattr(alert_counts, "_hour", lambda: 1001)
    detect(device, csv(FLOWS), group=60)
    detect(device, csv(FLOWS), keep_benign=True)
    later = [(1001, name, 2 * alerts) for name, alerts in once]
    assert len(once) > 1
    assert alert_counts.recent(device._store) == [(1000, *each) for each in once] + later
    monkeypatch.setattr(alert_counts, "_hour", lambda: 1048)
    assert alert_counts.recent(device._store) == later


def test_the_counts_go_with_any_wipe(device, csv):
    device.limit(share_alerts=True)
    assert detect(device, csv(FLOWS))
    device._store.scrub()
    assert alert_counts.recent(device._store) == []
