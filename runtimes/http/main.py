from eventsource_fn.runtimes.http import asgi_app
from examples.orders import app

asgi = asgi_app(app)
