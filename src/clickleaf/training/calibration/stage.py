"""The last stage: giving the steady head its calibrator, and recording how the model did."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.features.folds import Folds
from clickleaf.features.offsets import volatility
from clickleaf.features.sketch import Sketch
from clickleaf.learners.curve import calibrated, raised
from clickleaf.model.calibrator import Calibrator
from clickleaf.model.click_model import ClickModel
from clickleaf.model.probe import draw_probe
from clickleaf.runtime.arrays import F64
from clickleaf.training.calibration.curve import fit_curve
from clickleaf.training.calibration.level import Scored
from clickleaf.training.calibration.segments import fit_segments
from clickleaf.training.dataset import Dataset, head_logits
from clickleaf.training.plan import HeadPlan, Plan
from clickleaf.training.recipes import recipe_for
from clickleaf.training.splitting import TrainingData
from clickleaf.training.validation import record_held_out


def calibrate(model: ClickModel, plan: Plan, dataset: Dataset, data: TrainingData) -> ClickModel:
    sample, folds, treatments = data.sample, data.folds, model.treatments
    as_new = Dataset(folds.grouping.as_new(dataset.batch), dataset.matrix)
    logits = head_logits(model.steady, as_new, sample, data.config.threads)
    curve = curve_of(plan.steady, logits, data)
    streamed = plan.steady.network_weight if recipe_for(data.config).trees else 1.0
    calibrator = completed(curve, Scored(logits, sample), [sample], folds, data.schema, streamed)
    model = replace(
        model,
        steady=replace(model.steady, calibrator=calibrator),
        treatments=treatments and replace(treatments, rates=treatments.rates.frozen()),
        volatility=volatility(sample, calibrated(curve, logits, sample.offset)) if data.config.time else 0.0,
        grouping=folds.grouping,
        sketch=Sketch.of(sample, folds.held_out(sample), folds.rows) if model.design else None,
        probe=draw_probe(data.schema, sample),
    )
    model.note_time(sample)
    validation = data.validation
    rows = len(validation) if len(sample) == folds.rows else folds.held_out_rows
    record_held_out(model, validation, (plan.fresh or plan.steady).validation_logits, rows)
    return model


def curve_of(plan: HeadPlan, logits: F64, data: TrainingData) -> F64:
    """`logits` are of the sample, by the head that the plan gave."""
    held_out = Scored(plan.validation_logits, data.validation)
    return fit_curve(held_out, Scored(logits, data.sample), data.folds.timed)


def completed(
    curve: F64, learned: Scored, runs: Sequence[Batch], folds: Folds, schema: Schema, streamed: float = 1.0
) -> Calibrator:
    """The curve with the segments and the level. `runs` are the learned rows with their features, and `streamed` is
    the share of the head that learned the whole log, not just these.

    Each learner's last steps leave noise in both, which only the final head can show. They are sums over so many rows
    that having learned those hardly moves them.
    """
    config, sample = schema.config, learned.rows
    logits = calibrated(curve, learned.logits, sample.offset)
    first_half = (
        np.arange(len(sample)) < len(sample) / 2 if folds.timed else np.concatenate([*map(folds.of, runs)]) % 2 == 0
    )
    keys = [run.keys[: len(schema.active_keys)] for run in runs]
    segments, terms = fit_segments(Scored(logits, sample), keys, first_half)
    whole_log = config.presampled_negatives * config.keep_negatives / schema.negative_weight
    corrected = Scored(logits + terms, sample)
    shifts = ((streamed, whole_log), (1 - streamed, None))
    return Calibrator(
        raised(curve, sum(share * corrected.next_shift(kept) for share, kept in shifts if share)), segments
    )
