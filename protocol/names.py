"""The names of Retinue's own tools."""

TASK = "task"
TASK_ANSWER = "task_answer"
TASK_WAIT = "task_wait"
TASK_STOP = "task_stop"
AGENT = "agent"
SEND_MESSAGE = "send_message"
ASK_PARENT = "ask_parent"
ASK_USER = "ask_user"
WORKFLOW = "workflow"
SKILL = "skill"
READ_OVERFLOW = "read_overflow"

READING = ("read_file", "list_files", "glob", "grep")
STARTING = (AGENT, TASK)
TYPE_KEYS = {AGENT: "subagent_type", TASK: "agent-type"}  # the argument that names the child's type
CONCURRENT = (TASK, TASK_ANSWER, TASK_WAIT, TASK_STOP, AGENT)
DELEGATING = (*CONCURRENT, SEND_MESSAGE, ASK_PARENT)
