from eventsource_fn.runtimes.aws import lambda_handler
from examples.orders import app

handler = lambda_handler(app)
