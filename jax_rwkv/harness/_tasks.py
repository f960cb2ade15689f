"""Finds lm-eval's tasks and runs them."""

import numbers
from collections.abc import Sequence
from pathlib import Path

import lm_eval
import yaml
from lm_eval.tasks import TaskManager
from lm_eval.tasks.manager import TaskIndex

from jax_rwkv.harness._model import LanguageModel
from jax_rwkv.models import Network
from jax_rwkv.tokenizer import Tokenizer


def evaluate(
    model: Network,
    tokenizer: Tokenizer,
    tasks: Sequence[str],
    *,
    num_fewshot: int | None = None,
    limit: int | None = None,
    batch_size: int = 8,
    progress: bool = False,
) -> dict[str, dict[str, float]]:
    """Runs lm-eval's tasks, given by name or as YAML files. Gives each one's metrics by name."""
    if isinstance(tasks, str):
        raise TypeError(f"evaluate: tasks must be a list; got {tasks!r}.")
    files = {task: _kind_of(task) for task in tasks if task.lower().endswith((".yaml", ".yml"))}
    # The index of lm-eval's own tasks takes seconds to read. A group may name them.
    manager = TaskManager(include_defaults=any(files.get(task) != "task" for task in tasks))
    if unknown := [task for task in tasks if task not in files and task not in manager.all_tasks]:
        raise ValueError(f"{unknown[0]!r} is neither a .yaml file nor in `lm-eval ls tasks`.")
    results = lm_eval.simple_evaluate(
        model=LanguageModel(model, tokenizer, batch_size=batch_size, progress=progress),
        tasks=list(tasks),
        task_manager=manager,
        num_fewshot=num_fewshot,
        limit=limit,
        log_samples=False,
        torch_random_seed=None,
    )
    return {
        task: {
            name.removesuffix(",none"): value if isinstance(value, int) else float(value)
            for name, value in metrics.items()
            if isinstance(value, numbers.Real)
        }
        for task, metrics in results["results"].items()
    }


def _kind_of(file: str) -> str:
    if not Path(file).expanduser().is_file():
        raise FileNotFoundError(f"There is no task file {file}.")
    try:
        entry = TaskIndex.entry_from_path(Path(file))
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{file} is no task file: {error}") from error
    if entry is None:
        raise ValueError(f"{file} is no task file: it names no `task`.")
    return str(entry.kind.name.lower())
