from nodeagent.proxy.service.main import main

main()
