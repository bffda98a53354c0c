"""What a model reads in place of something that a provider would refuse."""

EMPTY_RESULT = "(no output)"
EMPTY_MESSAGE = "(no message)"
CONTINUE = "Continue."
UNNAMED_TOOL = "unnamed"
INVALID_ARGUMENTS_KEY = "invalid_arguments"
