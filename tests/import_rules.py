"""A contract for import-linter, which pyproject.toml names."""

import re

from importlinter import Contract, ContractCheck, output


class PrivateFiles(Contract):
    """Only `package` and what is inside it may import `package._name`."""

    def check(self, graph, verbose):
        faults = [
            f"{importer} imports {module}"
            for module in sorted(graph.modules)
            if (private := re.match(r"(.*)\._", module))
            for importer in sorted(graph.find_modules_that_directly_import(module))
            if not f"{importer}.".startswith(f"{private[1]}.")
        ]
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check):
        for fault in check.metadata["faults"]:
            output.print_error(fault, bold=False)
