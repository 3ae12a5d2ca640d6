"""The mapping from operator types to the classes that implement them."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module

from isp2npu.graph import op_traits
from isp2npu_targets import operators
from isp2npu_targets.ir import ConstraintError
from isp2npu_targets.operators.base import IntegerOperator

_OPERATOR_CLASSES: dict[str, type[IntegerOperator]] = {}


def register_operator[ClassT: type[IntegerOperator]](*op_types: str) -> Callable[[ClassT], ClassT]:
    """Return a class decorator that makes the class the implementation of `op_types`.

    The decorator raises `TypeError` if the class leaves a method of `IntegerOperator` abstract,
    and `ValueError` if a type is already registered or lacks `Trait.ACCELERATOR`.
    """

    def register_class(operator_class: ClassT) -> ClassT:
        if inspect.isabstract(operator_class):
            missing = ", ".join(sorted(operator_class.__abstractmethods__))
            raise TypeError(f"{operator_class.__name__} does not implement {missing}.")
        for op_type in op_types:
            if op_type not in op_traits.ACCELERATOR_OPS:
                raise ValueError(f"{op_type} needs Trait.ACCELERATOR in op_traits.OP_TRAITS.")
            if op_type in _OPERATOR_CLASSES:
                existing = _OPERATOR_CLASSES[op_type].__name__
                raise ValueError(f"{op_type} is already implemented by {existing}.")
        _OPERATOR_CLASSES.update(dict.fromkeys(op_types, operator_class))
        return operator_class

    return register_class


def get_operator_class(op_type: str) -> type[IntegerOperator]:
    """Return the class that implements `op_type`.

    Raises:
        ConstraintError: No class is registered for `op_type`.
    """
    _import_operator_modules()
    if op_type not in _OPERATOR_CLASSES:
        raise ConstraintError(f"no integer operator is registered for {op_type}")
    return _OPERATOR_CLASSES[op_type]


@cache
def _import_operator_modules() -> None:
    for module in pkgutil.iter_modules(operators.__path__, f"{operators.__name__}."):
        import_module(module.name)
