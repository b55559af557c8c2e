"""Whether probabilities hold on new traffic: against a simulator's truth, and over the public logs' segments."""

import numpy as np
from default_model import scored_by_peer
from harness import main, peer, report, run, scratch
from logs import PUBLIC

import clickleaf


def steady() -> None:
    train, test = (clickleaf.simulate(1_000_000, seed, drift=0, ad_days=1e9).to_pandas() for seed in (0, 1))
    true, unseen = test["true_p"].to_numpy(), ~test["user"].isin(train["user"]).to_numpy()
    for recipe, learner in (("auto", "logistic"), ("online", "logistic"), ("online", "ffm")):
        p = clickleaf.train(train, "click", recipe=recipe, learner=learner, ignore="time").predict(test)
        order, what = np.argsort(p), f"Steady, {recipe} {learner}"
        bands = [order[: len(p) // 2], *np.array_split(order, 10)[5:], order[-len(p) // 100 :], unseen]
        errors = np.array([100 * (p[band].sum() / true[band].sum() - 1) for band in bands])
        report(f"{what}: error of the mean, %", 100 * abs(p.sum() / true.sum() - 1), "<= 2")
        report(f"{what}: worst band, %", np.abs(errors).max(), "<= 5", str(errors.round(1)))


def drifting() -> None:
    errors = []
    for world in range(6):
        rows = clickleaf.simulate(300_000, world, world=world).to_pandas()
        train, test = rows[:260_000], rows[260_000:]
        model = clickleaf.train(train, "click", time="time", position="position")
        frozen = clickleaf.evaluate(model, test)
        model = clickleaf.train(train, "click", time="time", position="position", label_delay="10m")
        replayed = clickleaf.evaluate(model, test, replay=True)
        errors.append([s.calibration * test["click"].sum() / test["true_p"].sum() - 1 for s in (frozen, replayed)])
    for what, target, own in zip(("frozen", "replayed"), ("<= 3", "<= 2"), 100 * np.array(errors).T, strict=True):
        report(f"Drifting worlds, {what}: mean error of the level, %", np.abs(own).mean(), target, str(own.round(1)))


def segment_error(log: str, p: np.ndarray) -> list[float]:
    np.save(saved := scratch() / "p.npy", p)
    return list(map(float, run(*peer("segment_error", log, saved)).output.split()[-2:]))


def segments() -> None:
    for name, log in PUBLIC.items():
        model = clickleaf.train(log.path("train"), **log.options)
        ours, p_value = segment_error(name, model.predict(log.path("test")))
        theirs, _ = segment_error(name, np.array(scored_by_peer("CatBoost", name)["p"]))
        report(
            f"{name}: error over segments, sd", ours, "" if p_value > 0.05 else f"<= {theirs:.2f}", f"p = {p_value:.2g}"
        )


if __name__ == "__main__":
    main(steady, drifting, segments)
