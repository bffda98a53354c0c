"""Every other provider, through Pydantic AI."""
