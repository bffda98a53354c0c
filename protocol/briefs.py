"""Counts of the children that have had the same brief, which is an agent type and a prompt."""

import hashlib

BRIEFS_TALLIED = 10_000

Tally = dict[str, int]  # by digest, oldest first


def digest_of(agent_type: str, prompt: str) -> str:
    brief = f"{agent_type}\0{prompt.strip()}".encode(errors="surrogatepass")
    return hashlib.blake2b(brief, digest_size=16).hexdigest()


def count_brief(tally: Tally, digest: str) -> None:
    tally[digest] = tally.get(digest, 0) + 1
    if len(tally) > BRIEFS_TALLIED:
        del tally[next(iter(tally))]
