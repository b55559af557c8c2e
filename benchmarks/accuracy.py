"""Test scores on the public logs, with default settings. It needs no peer, and CI runs it."""

from typing import Any

from harness import main, report
from logs import PUBLIC

import clickleaf


def scores(name: str, **options: Any) -> Any:
    log = PUBLIC[name]
    return clickleaf.evaluate(clickleaf.train(log.path("train"), **log.options, **options), log.path("test"))


def check(what: str, result: Any, log_loss: str, calibration: str = "", holding: str = "") -> None:
    report(f"{what}: log loss", result.log_loss, log_loss, holding=holding)
    report(f"{what}: calibration error, %", 100 * abs(result.calibration - 1), calibration, f"{result.calibration:.4f}")


def default_model() -> None:
    check("Criteo", scores("criteo"), "<= 0.4770", "<= 2", holding="<= 0.4795")
    check("Criteo, a tenth of the negatives", scores("criteo", keep_negatives=0.1), "", "<= 3")
    check("Amazon", scores("amazon"), "<= 0.1375", "<= 2", holding="< 0.1400")
    check("KuaiRand's click", scores("kuairand click"), "<= 0.5965", holding="<= 0.5990")
    like = scores("kuairand like")
    report("KuaiRand's like: log loss", like.log_loss, "<= 0.0730")
    report("KuaiRand's like: calibration error, %", 100 * abs(like.calibration - 1), "<= 10", holding="< 15")


def freshness() -> None:
    flights = PUBLIC["flights"]
    steady = scores("flights")
    check("Flights", steady, "<= 0.4540")
    model = clickleaf.train(flights.path("train"), **flights.options, label_delay="30m")
    check(
        "Flights, replayed",
        clickleaf.evaluate(model, flights.path("test"), replay=True),
        "<= 0.362",
        "<= 2",
    )
    frozen = clickleaf.evaluate(model, flights.path("test"))
    report("Flights, that model frozen: log loss over the steady model's", frozen.log_loss / steady.log_loss, "<= 1.02")


def learners() -> None:
    targets = {"logistic": 0.4860, "ftrl": 0.4860, "bopr": 0.4860, "fm": 0.4845, "ffm": 0.4830, "wide-deep": 0.4830}
    for learner, target in targets.items():
        check(f"Criteo, online {learner}", scores("criteo", recipe="online", learner=learner), f"< {target}", "<= 3")
    check("Criteo, online dcn", scores("criteo", recipe="online", learner="dcn"), "")


def many_classes() -> None:
    flights, losses = PUBLIC["flights"], {}
    for learner in ("softmax", "hierarchical-softmax"):
        model = clickleaf.train(flights.path("train"), "dest", ignore="distance,flight", learner=learner)
        losses[learner] = clickleaf.evaluate(model, flights.path("test")).log_loss
    detail = "{hierarchical-softmax:.4f} against {softmax:.4f}".format_map(losses)
    report(
        "Flights' destination: hierarchical over flat log loss",
        losses["hierarchical-softmax"] / losses["softmax"],
        "<= 1.05",
        detail,
    )


if __name__ == "__main__":
    main(default_model, freshness, learners, many_classes)
