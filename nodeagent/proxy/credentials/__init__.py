"""This package lets a sandbox use a secret that it never sees.

The sandbox holds a random placeholder, which the proxy replaces on the way out:

    cache.py       fetches secrets from the supervisor
    request.py     does all of this for one request and its reply
    injection.py   replaces placeholders in headers and query parameters
    signing.py     signs a request for AWS: aws_requests.py judges it, and sigv4.py uses botocore
    masking.py     hides secrets in what an origin sends back
    masks.py       turns a mask that the sandbox sends back into its placeholder
"""
