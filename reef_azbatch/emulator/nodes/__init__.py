"""The account's nodes and what runs on them, their network, and the agent that runs their commands."""
