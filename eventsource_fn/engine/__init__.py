"""Run the handlers of a delivery, and decide what becomes of it. No client is imported here."""
