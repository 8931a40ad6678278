"""Which Keras optimizers can update a table row by row."""

import dataclasses
from typing import Any

import keras

from keras_sharded_emb.kernels import rules


@keras.saving.register_keras_serializable("keras_sharded_emb")
class RowWiseAdagrad(keras.optimizers.Optimizer):
    """Adagrad with one accumulator for each row, so that its state is almost free.

    A row's accumulator gains the mean square of its gradient. Any rank may make one alone.

    ```python
    kse.ShardedEmbedding(10**8, 64, optimizer=kse.RowWiseAdagrad(0.05))
    ```

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: Where the accumulators start.
        epsilon: Added to the accumulator under the square root, as in Keras's Adagrad.
        **kwargs: The arguments of every Keras optimizer.

    Shapes:
        A variable `(..., width)` has accumulators `(..., 1)`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        if initial_accumulator_value < 0:
            raise ValueError(
                f"initial_accumulator_value is {initial_accumulator_value}. Use 0 or more."
            )
        self.initial_accumulator_value = initial_accumulator_value
        self.epsilon = epsilon

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        start = keras.initializers.Constant(self.initial_accumulator_value)
        self._accumulators = [
            self.add_variable(
                (*variable.shape[:-1], 1)[: variable.ndim],
                start,
                variable.dtype,
                name="accumulator",
            )
            for variable in variables
        ]
        self._places = {id(variable.value): place for place, variable in enumerate(variables)}

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        ops = keras.ops
        value = variable.value if isinstance(variable, keras.Variable) else variable
        accumulator = self._accumulators[self._places[id(value)]]
        square = ops.square(gradient)
        self.assign_add(accumulator, ops.mean(square, -1, True) if len(square.shape) else square)
        rate = ops.cast(learning_rate, variable.dtype)
        self.assign_sub(variable, rate * gradient / ops.sqrt(accumulator + self.epsilon))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "initial_accumulator_value": self.initial_accumulator_value,
            "epsilon": self.epsilon,
        }


RULES: dict[type, type[rules.Rule]] = {
    keras.optimizers.SGD: rules.Sgd,
    keras.optimizers.Adagrad: rules.Adagrad,
    keras.optimizers.RMSprop: rules.RmsProp,
    keras.optimizers.Adam: rules.Adam,
    keras.optimizers.AdamW: rules.Adam,
    keras.optimizers.Ftrl: rules.Ftrl,
    RowWiseAdagrad: rules.Adagrad,
}
# These act on the whole step, so only the compiled optimizer can have them.
STEP_OPTIONS = ("global_clipnorm", "gradient_accumulation_steps", "loss_scale_factor")


def rule_for(optimizer: keras.optimizers.Optimizer, table: str) -> rules.Rule:
    """The optimizer's arithmetic on touched rows. `table` is its label in errors."""
    kind = type(optimizer)
    if kind not in RULES:
        raise ValueError(
            f"{table} cannot be trained by {kind.__name__}, which has no row-by-row form. Give the "
            f"table an optimizer= of its own: {', '.join(known.__name__ for known in RULES)}."
        )
    if optimizer.use_ema:
        raise ValueError(
            f"{table} cannot be trained with use_ema=True, which would change every row at every "
            "step. Give the table an optimizer= of its own, without it."
        )
    names = [field.name for field in dataclasses.fields(RULES[kind]) if field.name != "per_row"]
    settings = {name: getattr(optimizer, name) for name in names}
    if kind is RowWiseAdagrad:
        settings["per_row"] = True
    return RULES[kind](**settings)


def check_own_optimizer(optimizer: keras.optimizers.Optimizer, table: str) -> None:
    rule_for(optimizer, table)
    for option in STEP_OPTIONS:
        if getattr(optimizer, option) is not None:
            raise ValueError(
                f"{table} has an optimizer with {option}. Set that on the compiled optimizer, "
                "where it covers every table."
            )
