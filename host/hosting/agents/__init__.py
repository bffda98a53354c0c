"""The agents of a host: which there are, what each is given, and how one starts another."""
