"""The grouping of the fields of `Context`."""

from dataclasses import fields, replace

from isp2npu import Context, Recipe, Target
from isp2npu.pipeline.context import Diagnostics, GraphAnnotations, PassInputs


def test_each_field_belongs_to_exactly_one_group():
    groups = (PassInputs, GraphAnnotations, Diagnostics)
    expected = [field.name for group in groups for field in fields(group)]
    assert [field.name for field in fields(Context)] == expected


def test_replace_copies_fields_of_all_groups():
    context = Context(Target(name="chip"), Recipe(), [], host={"node": "reason"}, notes=["note"])
    context.budgeted = True
    trial = replace(context, notes=[])
    assert (trial.target.name, trial.host, trial.budgeted) == ("chip", {"node": "reason"}, True)
    assert (trial.notes, context.notes) == ([], ["note"])
