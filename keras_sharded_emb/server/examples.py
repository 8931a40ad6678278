"""One request's inputs, whichever protocol brought them, and how requests join and part."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_sharded_emb.dump.export_format import Description, Field
from keras_sharded_emb.serving.requests import signature_arrays

Arrays = dict[str, np.ndarray]


@dataclass(slots=True)
class Examples:
    """Checked inputs.

    Attributes:
        content: The signature's arrays, or each input's nested lists. Converting lists costs
            about as much for one example as for a batch, so it waits until they are joined.
        values: How many ids and other values there are, with padding.
        form: Equal for requests that can be joined.
    """

    content: Any
    count: int
    values: int
    form: Hashable


def is_padded(field: Field) -> bool:
    return field.padding is not None and field.shape[1:] == [None]


def from_arrays(description: Description, arrays: Arrays) -> Examples:
    fields = description.inputs
    first = arrays[[*fields[0].row_lengths, fields[0].values][0]]
    shapes = [arrays[field.values].shape[1:] for field in fields if not is_padded(field)]
    values = sum(arrays[field.values].size for field in fields)
    return Examples(arrays, len(first) if first.ndim else 0, values, ("arrays", *shapes))


def objection_to_joining(description: Description) -> str | None:
    """What the shapes alone show to stand in the way of batching."""
    for field in description.inputs:
        if field.shape[:1] != [None]:
            return f"the input {field.values} has no batch axis of any size"
    for field in description.outputs:
        if field.shape[:1] != [None]:
            return f"the output {field.values} has no batch axis"
        if None in field.shape[len(field.row_lengths) + 1 :]:
            return f"the shape of the output {field.values} may depend on the rest of the batch"
    return None


def join(description: Description, requests: Sequence[Examples]) -> Arrays:
    contents, fields = [request.content for request in requests], description.inputs
    if not isinstance(contents[0], dict):
        columns = zip(fields, zip(*contents, strict=True), strict=True)
        batch = {field.name: list(itertools.chain(*parts)) for field, parts in columns}
        return signature_arrays(description, batch)
    if len(contents) == 1:
        return contents[0]
    paddings = {field.values: field.padding for field in fields if is_padded(field)}
    return {
        name: _concatenate([content[name] for content in contents], paddings.get(name))
        for name in contents[0]
    }


def _concatenate(parts: list[np.ndarray], padding: int | str | None) -> np.ndarray:
    if padding is None:
        return np.concatenate(parts)
    shape = sum(map(len, parts)), max(part.shape[1] for part in parts)
    joined, start = np.full(shape, padding, parts[0].dtype), 0
    for part in parts:
        joined[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return joined


def split(description: Description, outputs: Arrays, counts: list[int]) -> list[Arrays] | None:
    """Each request's outputs, or None if they do not have one row for each example."""
    answers: list[Arrays] = [{} for _ in counts]
    for field in description.outputs:
        bounds = [0, *itertools.accumulate(counts)]
        for name in (*field.row_lengths, field.values):
            array = outputs[name]
            if array.shape[:1] != (bounds[-1],):
                return None
            for answer, (start, end) in zip(answers, itertools.pairwise(bounds), strict=True):
                answer[name] = array[start:end]
            if name != field.values:
                bounds = np.append(0, array.cumsum())[bounds].tolist()
    return answers
