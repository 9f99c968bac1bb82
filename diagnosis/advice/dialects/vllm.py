"""vLLM, to which none of llama.cpp's settings carries over."""

from spilltop.diagnosis.advice.dialects.neutral import Dialect
from spilltop.diagnosis.advice.fix import Fix


class Vllm(Dialect):
    def more_cache_room(self) -> Fix:
        return Fix("raise --gpu-memory-utilization, or lower --max-model-len")

    def more_at_once(self) -> Fix:
        return Fix("raise --max-num-seqs or --max-num-batched-tokens")


DIALECT = Vllm
