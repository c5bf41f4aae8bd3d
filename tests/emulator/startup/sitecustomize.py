"""Under `run`, starts the emulation in each Python process as soon as it imports the product."""

import importlib.util
import os
import sys


class EmulateOnImport:
    def find_spec(self, name, path, target=None):
        if name != "transformer_engine_rocm.pytorch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_emulate(module):
            execute(module)
            from emulation import emulated

            emulated(os.environ["EMULATED_GPU"]).start()

        spec.loader.exec_module = execute_and_emulate
        return spec


sys.meta_path.insert(0, EmulateOnImport())
