"""The workspace's limits. docs/tools.md lists them."""

PAGE_CHARACTERS = 15_000  # with its notes, a result stays under 16,000
PAGE_ROWS = 1000
WHOLE_ROWS = 200_000  # of a search for code, which gets no pages
WHOLE_BYTES = 32 * 2**20  # of a search or a command for code
PATH_CHARACTERS = 4096
GLOB_CHARACTERS = 1000
GLOB_ALTERNATIVES = 256
SEARCH_SECONDS = 20.0
SEARCHES_AT_ONCE = 4  # in one conversation
SEARCHES_IN_PROCESS = 48  # each holds a process and a few open files
SEARCHED_FILE_BYTES = 64 * 2**20
EDITED_FILE_BYTES = 16 * 2**20
COMMAND_HEAD_BYTES = 5000
COMMAND_TAIL_BYTES = 10_000
SURVEYED_FOLDERS = 200_000  # under one folder that the sandbox searches
GIT_SECONDS = 600.0
