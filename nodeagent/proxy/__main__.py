from nodeagent.proxy.service import main

main()
