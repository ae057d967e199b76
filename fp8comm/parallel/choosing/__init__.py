"""`"auto"`: times our exchanges against torch's on the user's links, and checks their results.

A hook describes each of its links as a `Link`. `race` times one on scratch tensors, which `scratch`
fills and compares, and a `Choice` decides from the times and remembers.
"""

from fp8comm.parallel.choosing import scratch
from fp8comm.parallel.choosing.choice import Choice
from fp8comm.parallel.choosing.link import Link, Payload, Run
from fp8comm.parallel.choosing.rehearsal import rehearse
