"""OpenAI's two protocols, and the services that speak them."""
