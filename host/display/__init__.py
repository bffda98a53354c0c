"""What a person sees of a run: the live tree, its prompts, and the tree and timeline of a past run."""
