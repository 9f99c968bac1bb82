"""`spilltop tune`: a pure plan and judge, around the one file that runs llama-bench."""
