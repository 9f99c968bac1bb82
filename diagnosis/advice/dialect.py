from spilltop.diagnosis.advice.llama_flags import SHORT_NAMES as SHORT_NAMES
