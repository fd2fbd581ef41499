"""Python calls on warm workers: `Evaluator`, `Executor`, and the scheduler that serves both."""
