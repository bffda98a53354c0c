"""What command hooks say to a model."""

BLOCKED = "One of the user's hooks blocked this, and gave no reason."
FAILED = "One of the user's hooks must check this, and {}."
ASKS = "One of the user's hooks wants the user to confirm this call first. {}"
ABSENT = "The user must confirm this call, since a hook that checks it cannot run: {}."
SAID = "[From one of the user's hooks: {}]"
