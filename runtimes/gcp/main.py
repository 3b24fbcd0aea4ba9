from eventsource_fn.runtimes.gcp import http_function
from examples.orders import app

main = http_function(app)
