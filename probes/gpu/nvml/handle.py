"""Asks NVML about one device, and sorts out what its errors mean."""

from typing import Any

import pynvml

_FINAL = {
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
}
CARD_GONE = {pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED}
DRIVER_GONE = {
    pynvml.NVML_ERROR_UNINITIALIZED,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
}


class Handle:
    def __init__(self, raw: object) -> None:
        self.raw = raw
        self.last_error: int | None = None
        self._refused: dict[tuple[object, ...], int] = {}

    def get(self, name: str, *arguments: object, **varying: object) -> Any:
        """The answer of nvmlDeviceGet<name>, or None. Raises if the card or the driver is gone.

        GeForce cards support only some calls. One that is refused for good is not made again,
        whatever its `varying` arguments.
        """
        question = (name, *arguments)
        call = getattr(pynvml, f"nvmlDeviceGet{name}", None)  # older bindings lack some
        self.last_error = self._refused.get(question)
        if call is None or self.last_error:
            return None
        try:
            return call(self.raw, *arguments, **varying)
        except pynvml.NVMLError as error:
            if error.value in CARD_GONE or error.value in DRIVER_GONE:
                raise
            self.last_error = error.value
            if error.value in _FINAL:
                self._refused[question] = error.value
            return None

    def get_first(self, names: tuple[str, ...], *arguments: object) -> Any:
        """The first answer among calls that replaced one another, newest first."""
        answers = (self.get(name, *arguments) for name in names)
        return next((answer for answer in answers if answer is not None), None)

    def memory(self) -> Any:
        # Version 1 counts the driver's own reserve as used. WSL and old drivers have no other.
        info = self.get("MemoryInfo", pynvml.nvmlMemory_v2) or self.get("MemoryInfo")
        return info if info and info.total else None

    def instances(self) -> list["Handle"]:
        """Its MIG instances, which answer for it to a user without privileges."""
        mode = self.get("MigMode")
        count = self.get("MaxMigDeviceCount") if mode and mode[0] else None
        slots = (self.get("MigDeviceHandleByIndex", slot) for slot in range(count or 0))
        return [Handle(raw) for raw in slots if raw]
